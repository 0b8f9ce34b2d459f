"""`ninelives bench`: times any OpenAI-compatible servers, through HTTP alone."""
