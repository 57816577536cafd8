"""The tags that say what a DICOM image is, where it lies and what its numbers mean."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from pydicom import Dataset, Sequence
from pydicom.datadict import tag_for_keyword
from pydicom.multival import MultiValue

PALETTE = [
    keyword
    for colour in ("Red", "Green", "Blue")
    for keyword in (
        f"{colour}PaletteColorLookupTableDescriptor",
        f"{colour}PaletteColorLookupTableData",
        f"Segmented{colour}PaletteColorLookupTableData",
    )
]
# Nuclear medicine lists a value for each frame in these.
VECTORS = ["SliceVector", "TimeSlotVector", "TimeSliceVector", "RRIntervalVector", "EnergyWindowVector"]

# An enhanced file keeps a frame's tags in the one item of each of these sequences.
_FUNCTIONAL_GROUPS = """
    FrameContentSequence PixelMeasuresSequence PlanePositionSequence PlaneOrientationSequence
    PlanePositionVolumeSequence PlaneOrientationVolumeSequence PixelValueTransformationSequence
    CardiacSynchronizationSequence RespiratorySynchronizationSequence TemporalPositionSequence MREchoSequence
    MRImageFrameTypeSequence CTImageFrameTypeSequence SegmentIdentificationSequence
    UnassignedSharedConvertedAttributesSequence UnassignedPerFrameConvertedAttributesSequence
""".split()  # noqa: SIM905
_PLAIN = """
    MediaStorageSOPClassUID SOPClassUID
    SeriesInstanceUID SeriesNumber SeriesDescription ImageType FrameType InstanceNumber
    ConcatenationUID InConcatenationNumber InConcatenationTotalNumber ConcatenationFrameOffsetNumber
    SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence DetectorInformationSequence

    Rows Columns NumberOfFrames SamplesPerPixel PlanarConfiguration PhotometricInterpretation
    BitsAllocated BitsStored PixelRepresentation
    RescaleSlope RescaleIntercept DoseGridScaling ModalityLUTSequence RealWorldValueMappingSequence
    RealWorldValueSlope RealWorldValueIntercept

    ImagePositionPatient ImageOrientationPatient ImagePositionVolume ImageOrientationVolume
    PixelSpacing NominalScannedPixelSpacing SpacingBetweenSlices SliceThickness
    GridFrameOffsetVector SliceLocationVector InStackPositionNumber FrameIncrementPointer

    TemporalPositionIndex TemporalPositionIdentifier TemporalPositionTimeOffset FrameReferenceTime TriggerTime
    NominalCardiacTriggerDelayTime NominalPercentageOfCardiacPhase
    NominalRespiratoryTriggerDelayTime NominalPercentageOfRespiratoryPhase
    FrameAcquisitionDateTime AcquisitionDateTime AcquisitionDate AcquisitionTime AcquisitionNumber ContentTime
    EchoNumbers EchoTime EffectiveEchoTime ReferencedSegmentNumber DimensionIndexValues ImageIndex
""".split()  # noqa: SIM905
_KEYWORDS = {
    tag: keyword for keyword in (*_PLAIN, *_FUNCTIONAL_GROUPS, *PALETTE, *VECTORS) if (tag := tag_for_keyword(keyword))
}
WANTED = list(_KEYWORDS)
_UNREADABLE = "?"


class Tags(dict[str, Any]):
    """A dict of tag values by pydicom's keywords. A tag that is empty counts as absent."""

    @staticmethod
    def of(dataset: Dataset) -> Tags:
        """Collect the wanted tags of a file or a sequence's item, with those in its functional groups."""
        tags = Tags()
        for tag in _KEYWORDS.keys() & map(int, dataset.keys()):
            try:
                element = dataset[tag]
            except Exception:  # pydicom parses a value only now. One that is malformed matters only if it is used.
                tags[_KEYWORDS[tag]] = _UNREADABLE
            else:
                if not element.is_empty:
                    tags[_KEYWORDS[tag]] = element.value
        for keyword in _FUNCTIONAL_GROUPS:
            if tags.items_of(keyword):
                tags.update(tags.first_item(keyword))
                del tags[keyword]
        return tags

    def overridden(self, others: Mapping[str, Any]) -> Tags:
        return Tags({**self, **others})

    def listed(self, keyword: str) -> list[Any]:
        """Return a tag's values, of which there may be none, one or several."""
        value = self.get(keyword, [])
        return list(value) if isinstance(value, MultiValue | list) else [value]

    def items_of(self, keyword: str) -> list[Dataset]:
        """Return the items of a sequence."""
        value = self.get(keyword)
        return list(value) if isinstance(value, Sequence) else []

    def first_item(self, keyword: str) -> Tags:
        items = self.items_of(keyword)
        return Tags.of(items[0]) if items else Tags()

    def texts(self, keyword: str) -> list[str]:
        return [str(value).strip(" \0") for value in self.listed(keyword)]

    def text(self, keyword: str) -> str:
        return "\\".join(self.texts(keyword))

    def numbers(self, keyword: str) -> list[float]:
        """Return a tag's values, or none unless all are finite numbers."""
        try:
            numbers = [float(value) for value in self.listed(keyword)]
        except (TypeError, ValueError):
            return []
        return numbers if all(map(math.isfinite, numbers)) else []

    def number(self, keyword: str) -> float | None:
        return next(iter(self.numbers(keyword)), None)

    def integer(self, keyword: str, default: int = 0) -> int:
        """Return a count or a size. The default also stands in for 0."""
        return int(self.number(keyword) or default)
