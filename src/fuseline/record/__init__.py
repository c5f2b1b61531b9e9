"""Records: the state of a model, an optimizer or a scheduler, apart from device and storage precision."""

from fuseline.process import require_pytorch

require_pytorch(__name__)

from fuseline.record import burn
from fuseline.record.conversion import convert
from fuseline.record.errors import RecordError, RecordWarning
from fuseline.record.precision import (
    BFloat16PrecisionSettings,
    DoublePrecisionSettings,
    FullPrecisionSettings,
    HalfPrecisionSettings,
    PrecisionSettings,
)
from fuseline.record.reading import Contents, read
from fuseline.record.records import (
    AdamState,
    AdamStateItem,
    AdaptiveMomentumState,
    AdaptiveMomentumStateItem,
    BatchNormRecord,
    BatchNormRecordItem,
)
from fuseline.record.saving import load, save

__all__ = [
    "AdamState",
    "AdamStateItem",
    "AdaptiveMomentumState",
    "AdaptiveMomentumStateItem",
    "BFloat16PrecisionSettings",
    "BatchNormRecord",
    "BatchNormRecordItem",
    "Contents",
    "DoublePrecisionSettings",
    "FullPrecisionSettings",
    "HalfPrecisionSettings",
    "PrecisionSettings",
    "RecordError",
    "RecordWarning",
    "burn",
    "convert",
    "load",
    "read",
    "save",
]
