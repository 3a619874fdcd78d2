"""The ASGI middleware around the engine's HTTP app. Start with `middleware`."""
