"""Starting ranks, their groups, and the one edge to Megatron."""
