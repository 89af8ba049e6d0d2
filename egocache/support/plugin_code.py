from egocache.support.registry import describe_error as describe_error
from egocache.support.registry import neighbours_of as neighbours_of
