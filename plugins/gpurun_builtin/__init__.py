"""The built-in plugins. They use the public API only, and load through entry points."""
