"""What to do: whom to treat, and what one unit could change."""
