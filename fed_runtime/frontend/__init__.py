"""From TFF computations and their GraphDefs to our graph."""
