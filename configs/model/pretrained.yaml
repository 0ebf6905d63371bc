# The shape comes from the source. Giving model.source selects this file by itself.
source: ???
