"""The drift alarm: `monitor` scores the recent objects, which `sightings` tells apart."""
