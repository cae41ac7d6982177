"""One module for each family of models, and the parts that they share."""
