"""What a model is: its variables, what each reads, and the evidence on them."""
