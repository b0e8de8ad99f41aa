"""Events from the health record, from their arrival until their visit has its row and its outcome."""
