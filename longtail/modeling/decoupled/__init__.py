"""A detector that finds objects and names them apart, on a frozen backbone."""
