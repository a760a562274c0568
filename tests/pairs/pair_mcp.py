"""The tool of `pair_tasks`, on a real MCP server."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("eyes", log_level="ERROR")


@server.tool()
def look() -> str:
    """Look."""
    return "aaaa"


server.run()
