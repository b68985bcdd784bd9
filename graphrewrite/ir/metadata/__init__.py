"""The names that a MetaGraph holds outside its edge lists."""
