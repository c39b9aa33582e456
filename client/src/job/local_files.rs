//! Files and folders on the submitter's machine, which are sent with the job.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use creel_common::content::ContentHash;
use creel_common::launch::{FileSpec, archive_stem};
use creel_common::problem::Problem;
use serde::{Deserialize, Serialize};

/// Of one list of files. These travel in each launch, and the rest through the store.
const MOST_INLINE_BYTES: u64 = 1 << 20;

/// The folder that fills a group's working directories.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a folder's path")]
pub enum Dir {
    Local(PathBuf),
    Stored { stored: ContentHash },
}

impl Dir {
    pub fn stored(&self) -> Option<ContentHash> {
        if let Self::Stored { stored } = self { Some(*stored) } else { None }
    }
}

/// The folders and large files that have yet to be stored. Until then a job has a stand-in for
/// each one's hash, so that all else can be checked before a long transfer.
#[derive(Debug, Default)]
pub struct Unsent(pub BTreeMap<ContentHash, PathBuf>);

impl Unsent {
    fn add(&mut self, path: &Path) -> ContentHash {
        let stand_in = ContentHash::of(path.as_os_str().as_encoded_bytes());
        self.0.insert(stand_in, path.to_owned());
        stand_in
    }

    pub(super) fn add_dir(&mut self, dir: &mut Dir, base: &Path) -> Result<(), Problem> {
        let Dir::Local(path) = dir else { return Ok(()) };
        let path = base.join(path);
        let detail = match path.metadata() {
            Ok(found) if found.is_dir() => {
                *dir = Dir::Stored { stored: self.add(&path) };
                return Ok(());
            }
            Ok(_) => format!("{} is not a folder; send it as a file", path.display()),
            Err(error) => format!("cannot read {}: {error}", path.display()),
        };
        Err(Problem::invalid("dir", detail))
    }

    /// `files`, with each `url` that is a plain path, relative to `base`, replaced by its content.
    pub(super) fn add_files(
        &mut self,
        files: &[FileSpec],
        base: &Path,
    ) -> Result<Arc<[FileSpec]>, Problem> {
        let mut room = MOST_INLINE_BYTES;
        let resolve = |(at, file): (usize, &FileSpec)| match &file.url {
            Some(path)
                if !path.contains("://")
                    && !["file:", "hdfs:"].iter().any(|it| path.starts_with(it)) =>
            {
                self.add_file(file, &base.join(path), &mut room)
                    .map_err(|detail| Problem::invalid(format!("files[{at}]"), detail))
            }
            _ => Ok(file.clone()),
        };
        files.iter().enumerate().map(resolve).collect()
    }

    fn add_file(
        &mut self,
        file: &FileSpec,
        path: &Path,
        room: &mut u64,
    ) -> Result<FileSpec, String> {
        let shown = path.display();
        let cannot_read = |error: std::io::Error| format!("cannot read {shown}: {error}");
        let metadata = path.metadata().map_err(cannot_read)?;
        let Some(name) =
            path.file_name().and_then(|name| name.to_str()).filter(|_| metadata.is_file())
        else {
            return Err(format!(
                "{shown} is not a file; send a folder with --dir, or `dir` in a job file"
            ));
        };
        let unpack = file.unpack.unwrap_or(archive_stem(name).is_some());
        let place =
            file.path.as_deref().unwrap_or(archive_stem(name).filter(|_| unpack).unwrap_or(name));
        let source = match room.checked_sub(metadata.len()) {
            Some(left) => {
                *room = left;
                FileSpec::inline(place, &std::fs::read(path).map_err(cannot_read)?)
            }
            None => FileSpec {
                path: Some(place.to_owned()),
                stored: Some(self.add(path)),
                ..FileSpec::default()
            },
        };
        Ok(FileSpec {
            sha256: file.sha256.clone(),
            unpack: Some(unpack),
            executable: file.executable || !unpack && metadata.permissions().mode() & 0o100 != 0,
            ..source
        })
    }
}
