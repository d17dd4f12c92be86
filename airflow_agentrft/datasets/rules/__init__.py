"""What makes a row valid for a technique and a model."""
