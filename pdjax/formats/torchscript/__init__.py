"""Following TorchScript's text on shapes alone, to write down the graph that it describes."""
