"""From whatever a row calls an image to an upright RGB picture."""

import base64
import hashlib
import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlparse

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from swiftrl.config.cache_folder import cache_folder
from swiftrl.data.faults import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, BadRow, DamagedImage, short_repr
from swiftrl.runs.storage import atomic_write

# Not every format that PIL knows: some of them start outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
SMALLEST_AREA = 28 * 28
_BASE64_OPENINGS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")
_PNG_METADATA = (b"eXIf", b"Raw profile type", b"XML:com.adobe.xmp")


@dataclass(frozen=True)
class ImageReader:
    root: Path = Path()
    """Where relative paths start."""
    min_pixels: int | None = None
    max_pixels: int | None = None
    fetch_urls: bool = False
    archive: str | None = None
    """The name of the zip file that `root` was unpacked from."""

    def load(self, value: Any) -> Image.Image:
        found = self.locate(value)
        if isinstance(found, Image.Image):
            image = upright_rgb(found)
        else:
            with _opened(_read(found), found) as stored:
                image = upright_rgb(stored)
        size = self._fitted(image.size)
        return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)

    def inspect(self, found: Path | bytes | Image.Image) -> tuple[tuple[int, int], bytes]:
        """The size that `load` gives and a digest of the contents, having made sure that the image is whole."""
        if isinstance(found, Image.Image):
            return self.load(found).size, hashlib.sha256(found.tobytes()).digest()
        data = _read(found)
        return self._fitted(_checked_size(data, found)), hashlib.sha256(data).digest()

    def locate(self, value: Any) -> Path | bytes | Image.Image:
        if isinstance(value, dict):
            keys = ("bytes", "path", "image", "url", "image_url")
            return self.locate(next((value[key] for key in keys if value.get(key)), None))
        if isinstance(value, Image.Image | bytes):
            return value
        if not isinstance(value, str | os.PathLike):
            raise BadRow(f"an image must be a path, bytes or a data URI, but this one is {short_repr(value)}")
        text = str(value).strip()
        scheme = text[:8].lower()
        if scheme.startswith("data:"):
            header, _, body = text.partition(",")
            return _from_base64(unquote(body)) if header.lower().endswith(";base64") else unquote_to_bytes(body)
        if text.startswith(_BASE64_OPENINGS) and len(text) > 64 and "." not in text:
            return _from_base64(text)
        if scheme.startswith(("http://", "https://")):
            if not self.fetch_urls:
                raise BadRow(f"image {short_repr(text)} is a URL; data.fetch_urls=true downloads such images")
            return _download(text)
        if scheme.startswith("file://"):
            text = unquote(urlparse(text).path)
        if "\0" in text or len(text) > 4096:
            raise BadRow(f"image {short_repr(text)} is not a path")
        if self.archive:
            return self._in_archive(text)
        path = self.root / os.path.expanduser(text)
        return self.root / text.replace("\\", "/") if "\\" in text and not os.path.exists(path) else path

    def _in_archive(self, text: str) -> Path:
        """A row's path may begin with the folders into which its authors unpack the archive."""
        parts = [part for part in text.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        for start in range(len(parts)):
            if os.path.isfile(path := self.root.joinpath(*parts[start:])):
                return path
        raise BadRow(f'image "{text}" is not in {self.archive}')

    def _fitted(self, size: tuple[int, int]) -> tuple[int, int]:
        area = size[0] * size[1]
        if self.max_pixels and area > self.max_pixels:
            scale = math.sqrt(self.max_pixels / area)
            return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
        least = self.min_pixels or min(SMALLEST_AREA, self.max_pixels or SMALLEST_AREA)
        if area < least:
            scale = math.sqrt(least / area)
            return math.ceil(size[0] * scale), math.ceil(size[1] * scale)
        return size


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==", altchars=b"-_")
    except ValueError as error:
        raise BadRow(f"an image's base64 is broken ({error})") from error


def _read(found: Path | bytes) -> bytes:
    if isinstance(found, bytes):
        return found
    try:
        if not found.is_file():
            raise BadRow(f'image "{found}" not found (a relative path starts at the data file, or at data.image_root)')
        if found.stat().st_size > MAX_IMAGE_BYTES:
            raise BadRow(f'image "{found}" is over the limit of {MAX_IMAGE_BYTES >> 20} MB')
        return found.read_bytes()
    except OSError as error:
        raise BadRow(f'image "{found}" cannot be read ({error.strerror})') from error


@contextmanager
def _opened(data: bytes, found: Path | bytes) -> Iterator[Image.Image]:
    name = f'image "{found}"' if isinstance(found, Path) else "an embedded image"
    too_large = BadRow(f"{name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels")
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise BadRow(f"{name} is in none of the formats {', '.join(FORMATS)}") from error
    except BadRow:
        raise
    except Exception as error:  # PIL's decoders raise nearly anything on a damaged file.
        raise DamagedImage(f"{name} is damaged ({error})") from error


def _checked_size(data: bytes, found: Path | bytes) -> tuple[int, int]:
    """The upright size, by the cheapest route that still reads the file to its end."""
    with _opened(data, found) as image:
        width, height = image.size
        if image.format == "PNG" and not any(mark in data for mark in _PNG_METADATA):
            try:
                image.verify()
            except (OSError, SyntaxError):
                with _opened(data, found) as again:
                    again.load()
            return width, height
        if image.format != "JPEG":
            return ImageOps.exif_transpose(image).size
        image.draft(None, (1, 1))
        image.load()
        sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (height, width) if sideways else (width, height)


def upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # PIL would clip these at 255, which turns a 16-bit picture white and a 0-to-1 picture black.
        values = np.nan_to_num(np.asarray(image, dtype=np.float64))
        top = values.max()
        full = 65535 if image.mode.startswith("I;16") or top > 255 else 1 if image.mode == "F" and top <= 1 else 255
        image = Image.fromarray((values / full * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _download(url: str) -> Path:
    """Kept on disk, so that training sees the picture that was checked."""
    import httpx

    path = cache_folder("images") / hashlib.sha256(url.encode()).hexdigest()
    if path.exists():
        return path
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as reply:
            if not reply.is_success:
                raise BadRow(f"image {short_repr(url)} cannot be fetched (HTTP {reply.status_code})")
            data = bytearray()
            for piece in reply.iter_bytes():
                data += piece
                if len(data) > MAX_IMAGE_BYTES:
                    raise BadRow(f"image {short_repr(url)} is over the limit of {MAX_IMAGE_BYTES >> 20} MB")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BadRow(f"image {short_repr(url)} cannot be fetched ({error})") from error
    try:
        _checked_size(bytes(data), b"")
    except BadRow as error:
        raise BadRow(f"image {short_repr(url)}: the reply is not a whole picture") from error
    with atomic_write(path) as partial:
        partial.write_bytes(data)
    return path
