"""Read DICOM with pydicom, in the modality's units and with higher values brighter."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from core.data.padding import fill_padding
from core.data.readers.contents import FileContents, convert_samples

SUFFIXES = (".dcm", ".dicom", ".ima")
AUXILIARY_MODALITIES = {"RTDOSE": "DICOM dose map", "SEG": "DICOM segmentation"}
AUXILIARY_IMAGE_TYPES = {"LOCALIZER": "DICOM localizer", "SCREEN SAVE": "DICOM screen capture"}
PHASE, REAL, IMAGINARY = "DICOM phase image", "DICOM real-part image", "DICOM imaginary-part image"
MR_COMPONENTS = {
    "P": PHASE, "PHASE": PHASE, "PHASE MAP": PHASE, "VELOCITY MAP": PHASE,
    "R": REAL, "REAL": REAL, "I": IMAGINARY, "IMAGINARY": IMAGINARY,
}  # fmt: skip
GE_COMPONENTS = {1: PHASE, 2: REAL, 3: IMAGINARY}  # by the value of GE's private tag (0043,xx2F)


def is_dicom(path: Path) -> bool:
    """Check the signature of a file with no suffix or a numeric one, as scanners write them."""
    if path.suffix[1:2].isalpha() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


@contextmanager
def open_dicom(path: Path) -> Iterator[FileContents]:
    import pydicom

    warnings.filterwarnings("ignore", module="pydicom")  # scanners violate the standard in harmless ways
    header = pydicom.dcmread(path, force=True, defer_size=4096)
    if "SOPClassUID" not in header and "MediaStorageSOPClassUID" not in header.file_meta and "Rows" not in header:
        raise ValueError("not DICOM: it has neither SOPClassUID nor Rows")
    if "TransferSyntaxUID" not in header.file_meta:  # files that predate this tag all use one encoding
        header.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    is_image = "Rows" in header or "Image Storage" in getattr(header.get("SOPClassUID"), "name", "")
    frame_count = int(header.get("NumberOfFrames") or 1) if is_image else 0  # reports, plans and DICOMDIR have none
    shapes = [(header.Rows, header.Columns) for _ in range(frame_count)]
    kinds = [_find_auxiliary_kind(header, index) for index in range(frame_count)]
    order = _sort_frames(header, kinds)
    patient = str(header.get("PatientID") or header.get("PatientName") or header.get("StudyInstanceUID") or "") or None
    position = _get_position(header, header)
    series = str(header.get("SeriesInstanceUID", ""))

    def read_image(index: int) -> np.ndarray:
        stored = pydicom.pixels.pixel_array(header, index=order[index] if frame_count > 1 else None)
        return _convert_frame(header, stored.reshape(*shapes[0], -1), order[index])

    yield FileContents(
        shapes, read_image, is_scan=True, patient=patient,
        slice_position=(series, float(header.get("InstanceNumber") or 0) if position is None else position),
        notes=["the frames are sorted by position"] * (order != sorted(order)),
        category=f"DICOM {header.get('Modality') or 'images'}",
        auxiliary_kinds=[kinds[index] for index in order],
    )  # fmt: skip


def _find_frame_tags(header: Any, index: int, sequence: str) -> Any:
    """Return frame `index`'s tags in `sequence`, which enhanced DICOM has per frame or shared, or else `header`."""
    frame_groups, shared_groups = (
        header.get(f"{scope}FunctionalGroupsSequence") or [] for scope in ("PerFrame", "Shared")
    )
    groups = [*([frame_groups[index]] if index < len(frame_groups) else []), *shared_groups]
    return next((items[0] for group in groups if (items := group.get(sequence))), header)


def _get_position(orientation_tags: Any, position_tags: Any) -> float | None:
    """Return the coordinate along the normal of the image plane."""
    axes, position = orientation_tags.get("ImageOrientationPatient"), position_tags.get("ImagePositionPatient")
    return float(np.cross(axes[:3], axes[3:]) @ np.array(position, dtype=float)) if axes and position else None


def _sort_frames(header: Any, kinds: list[str | None]) -> list[int]:
    """Order the frames by stack, then by volume, then by position. Frames in order of position stay as they are."""
    keys, counts = [], Counter[tuple[object, ...]]()
    for index, kind in enumerate(kinds):
        names = "PlaneOrientation", "PlanePosition", "FrameContent", "MREcho"
        orientation, location, content, echo = (_find_frame_tags(header, index, f"{name}Sequence") for name in names)
        if (position := _get_position(orientation, location)) is None:
            return list(range(len(kinds)))
        stack = str(content.get("StackID") or "").zfill(16)
        volume = kind or "", content.get("TemporalPositionIndex") or 0, echo.get("EffectiveEchoTime") or 0
        counts[plane := (stack, volume, round(position, 3))] += 1  # other dimensions repeat a position
        keys.append((stack, volume, counts[plane], position))
    is_sorted = (locations := [(stack, position) for stack, *_, position in keys]) == sorted(locations)
    return list(range(len(kinds))) if is_sorted else sorted(range(len(kinds)), key=keys.__getitem__)


def _find_auxiliary_kind(header: Any, index: int) -> str | None:
    """Name what frame `index` is, unless it is an ordinary image."""
    if kind := AUXILIARY_MODALITIES.get(modality := str(header.get("Modality"))):
        return kind
    tags = _find_frame_tags(header, index, "MRImageFrameTypeSequence")
    image_type = tags.get("FrameType") or header.get("ImageType") or []
    values = [] if isinstance(image_type, str) else [str(value).upper() for value in image_type[2:]]
    if kind := next(filter(None, map(AUXILIARY_IMAGE_TYPES.get, values)), None):
        return kind
    if component := tags.get("ComplexImageComponent"):
        return MR_COMPONENTS.get(str(component))
    if modality != "MR":
        return None
    with suppress(KeyError):
        value = header.get_private_item(0x0043, 0x2F, "GEMS_PARM_01").value
        return GE_COMPONENTS.get(value) if isinstance(value, int) else None
    return None if "M" in values else next(filter(None, map(MR_COMPONENTS.get, values)), None)


def _convert_frame(header: Any, stored: np.ndarray, index: int) -> np.ndarray:
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    if header.PhotometricInterpretation == "PALETTE COLOR":
        return convert_samples(apply_color_lut(stored[..., 0], header))
    if stored.shape[-1] > 1:
        return convert_samples(stored)
    stored, rescale_tags = stored[..., 0], _find_frame_tags(header, index, "PixelValueTransformationSequence")
    gray = apply_modality_lut(stored, rescale_tags)
    if header.PhotometricInterpretation == "MONOCHROME1":  # the minimum is white
        level_count = 2 ** header.get("BitsStored", 0)
        extremes = np.array([0, level_count - 1]) - header.get("PixelRepresentation", 0) * level_count // 2
        gray = (apply_modality_lut(extremes, rescale_tags).sum() - gray.astype(float)).astype(gray.dtype)
    if (padding := header.get("PixelPaddingValue")) is not None:
        # Writers confuse the signed and unsigned forms of this tag. Casting to the pixels' dtype corrects both.
        limits = np.array([padding, header.get("PixelPaddingRangeLimit", padding)]).astype(stored.dtype)
        gray = fill_padding(gray, (limits.min() <= stored) & (stored <= limits.max()))
    return gray
