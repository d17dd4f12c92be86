"""Writes a `Chat` as a row for each family of models. What a row has no room for is added to `Chat.lost`."""
