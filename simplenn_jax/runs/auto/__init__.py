"""A good model in a given time, with every open choice made by rule."""
