"""The operators as TaskFlow decorators."""
