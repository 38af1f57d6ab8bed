"""What each rank records of its calls, and how the records become one report of who is at fault."""
