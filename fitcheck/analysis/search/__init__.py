"""What else would fit: advice, plans and the largest sizes."""
