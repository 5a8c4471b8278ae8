"""The metrics on trial: how each scores maps of known quality."""
