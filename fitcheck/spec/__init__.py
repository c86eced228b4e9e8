"""The pydantic models that every command shares."""
