"""Values by the names of single variables, for code that looks them up itself."""

from collections.abc import Mapping

from fuseline.concepts.evidence import Value, as_values
from fuseline.concepts.plate_values import by_member
from fuseline.concepts.plates import Plate
from fuseline.concepts.variables import Variable


def member_values(values: object, variables: Mapping[str, Variable], argument: str) -> dict[str, Value]:
    """As `as_values`, with what was given for a plate shared out among its members."""
    found = as_values(values, variables, argument)
    for name in list(found):
        if isinstance(plate := variables[name], Plate):
            found = by_member(plate, found)
    return found
