"""What a member may do to its own records before it learns from them."""
