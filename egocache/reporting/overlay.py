from egocache.reporting.clips import draw_pose

__all__ = ["draw_pose"]
