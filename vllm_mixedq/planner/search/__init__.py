"""`mixedq plan`: finds the recipe with the least KL under a budget."""
