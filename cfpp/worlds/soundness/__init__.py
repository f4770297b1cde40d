"""What an answer rests on, and the refusals of questions that the model cannot answer."""
