"""Running encoders, and what sequences hold of their output."""
