from egocache.reporting.clips import FaceRecipes

__all__ = ["FaceRecipes"]
