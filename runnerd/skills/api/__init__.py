"""API skills: an OpenAPI file becomes operations, and an input becomes one HTTP request."""
