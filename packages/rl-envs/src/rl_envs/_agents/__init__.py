"""Programs that call an OpenAI or Anthropic client, and the endpoint that answers them."""
