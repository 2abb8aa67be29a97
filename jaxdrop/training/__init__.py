"""What SGD under random masks does: its stable step, its floor, its time and its balance."""
