"""Starting values and scales, estimated from the design without integrating."""
