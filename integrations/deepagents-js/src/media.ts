import { extname } from "node:path";

/** The files that Deep Agents hands to a model whole, and takes from it as base64. */
const MEDIA: Record<string, string[]> = {
  "image/png": ["png"],
  "image/jpeg": ["jpg", "jpeg"],
  "image/gif": ["gif"],
  "image/webp": ["webp"],
  "image/heic": ["heic"],
  "image/heif": ["heif"],
  "audio/mpeg": ["mp3"],
  "audio/wav": ["wav"],
  "audio/aiff": ["aiff"],
  "audio/aac": ["aac"],
  "audio/ogg": ["ogg"],
  "audio/flac": ["flac"],
  "video/mp4": ["mp4"],
  "video/webm": ["webm"],
  "video/mpeg": ["mpeg", "mpg"],
  "video/quicktime": ["mov"],
  "application/pdf": ["pdf"],
};

/** The MIME type of a picture, sound, film or PDF; undefined for any other file. */
export function mediaType(path: string): string | undefined {
  const extension = extname(path).slice(1).toLowerCase();
  return Object.keys(MEDIA).find((type) => MEDIA[type]?.includes(extension));
}
