"""Times Headwater beside the peers that are installed, and measures everyone's error."""
