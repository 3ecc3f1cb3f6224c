"""The drift alarm. `monitor` holds the recent objects to a `reference`, and scores them."""
