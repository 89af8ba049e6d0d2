from egocache.cache_schema.recipe import Role as Role
