"""A folder that holds one DICOM series."""

from pathlib import Path

import numpy
import SimpleITK

_POSITION = "0020|0032"
# In voxels. Positions are often rounded, and one missing slice puts its neighbours at least a third of one off.
FARTHEST_SLICE = 0.25


def read_series(folder: Path) -> SimpleITK.Image:
    series = SimpleITK.ImageSeriesReader.GetGDCMSeriesIDs(str(folder))
    if len(series) != 1:
        raise ValueError(f"it holds {len(series)} DICOM series; give each a folder of its own")
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), series[0])
    if len(files) == 1:
        return SimpleITK.ReadImage(files[0])
    reader = SimpleITK.ImageSeriesReader()
    reader.SetFileNames(files)
    # Each slice has its own slope, and would else be cast to the first one's type.
    reader.SetOutputPixelType(SimpleITK.sitkFloat32)
    reader.MetaDataDictionaryArrayUpdateOn()
    image: SimpleITK.Image = reader.Execute()
    for index, name in enumerate(files):
        position = numpy.array(list(map(float, reader.GetMetaData(index, _POSITION).split("\\"))))
        distance = position - image.TransformIndexToPhysicalPoint((0, 0, index))
        if (abs(distance @ numpy.reshape(image.GetDirection(), (3, 3))) / image.GetSpacing()).max() > FARTHEST_SLICE:
            raise ValueError(
                f"{Path(name).name} lies {numpy.linalg.norm(distance):.2g} mm off an even stack, so slices are "
                "missing, repeated or tilted; complete the series, or convert it with dcm2niix"
            )
    return image
