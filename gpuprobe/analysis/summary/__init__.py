"""What is said of all the steps of one kind."""
