//! Unpacks tar, gzipped tar and zip archives, so that no entry can leave its folder.

use std::fs;
use std::io::{self, BufReader, ErrorKind, Read, Seek};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use creel_common::launch::contained;
use creel_common::resources::Resource;
use creel_common::text::quoted;
use flate2::read::MultiGzDecoder;
use tar::EntryType;

use super::create_file;

const MAX_ENTRIES: u64 = 1_000_000;
const MAX_DEPTH: usize = 128;
const MAX_LINK_BYTES: u64 = 4096;

enum Kind {
    Directory,
    File { bytes: u64, mode: u32 },
    Symlink(PathBuf),
    HardLink(PathBuf),
}

pub fn unpack(mut archive: impl Read + Seek, folder: &Path, limit_bytes: u64) -> Result<()> {
    let mut magic = Vec::new();
    archive.by_ref().take(4).read_to_end(&mut magic)?;
    archive.rewind()?;
    let mut folder = Folder { root: folder, limit_bytes, bytes: 0, entries: 0 };
    let archive = BufReader::new(archive);
    match magic[..] {
        [] => bail!("it is empty"),
        [b'P', b'K', 3 | 5, 4 | 6] => unzip(archive, &mut folder),
        [0x1f, 0x8b, ..] => untar(MultiGzDecoder::new(archive), &mut folder),
        _ => untar(archive, &mut folder),
    }
}

fn untar(archive: impl Read, folder: &mut Folder<'_>) -> Result<()> {
    const DAMAGED: &str = "it is not a whole tar, tar.gz or zip archive";
    // The library reads long names whole, so those too must fit within the limit.
    let mut archive = archive.take(folder.limit_bytes.saturating_mul(2));
    for entry in tar::Archive::new(&mut archive).entries().context(DAMAGED)? {
        let mut entry = entry.ok().context(DAMAGED)?;
        let name = entry.path()?.into_owned();
        let target = || anyhow::Ok(entry.link_name()?.context(DAMAGED)?.into_owned());
        let kind = match entry.header().entry_type() {
            EntryType::Directory => Kind::Directory,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                Kind::File { bytes: entry.size(), mode: entry.header().mode()? }
            }
            EntryType::Symlink => Kind::Symlink(target()?),
            EntryType::Link => Kind::HardLink(target()?),
            EntryType::XGlobalHeader => continue,
            _ => bail!("the entry {} is a device or a pipe", quoted(&name.to_string_lossy())),
        };
        folder.add(&name, kind, &mut entry)?;
    }
    // gzip's checksum comes after the end of the tar.
    io::copy(&mut archive, &mut io::sink()).context(DAMAGED)?;
    Ok(())
}

fn unzip(archive: impl Read + Seek, folder: &mut Folder<'_>) -> Result<()> {
    let mut archive = zip::ZipArchive::new(archive).context("it is not a whole zip archive")?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        // Some Windows tools write their own separator.
        let name = entry.name()?.replace('\\', "/");
        let kind = if name.ends_with('/') {
            Kind::Directory
        } else if entry.is_symlink() {
            Kind::Symlink(io::read_to_string(entry.by_ref().take(MAX_LINK_BYTES))?.into())
        } else {
            Kind::File { bytes: entry.size(), mode: entry.unix_mode().unwrap_or(0) }
        };
        folder.add(Path::new(&name), kind, &mut entry)?;
    }
    Ok(())
}

struct Folder<'a> {
    root: &'a Path,
    limit_bytes: u64,
    bytes: u64,
    entries: u64,
}

impl Folder<'_> {
    fn add(&mut self, name: &Path, kind: Kind, content: &mut impl Read) -> Result<()> {
        self.entries += 1;
        ensure!(self.entries <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
        self.write(name, kind, content)
            .with_context(|| format!("the entry {}", quoted(&name.to_string_lossy())))
    }

    fn write(&mut self, name: &Path, kind: Kind, content: &mut impl Read) -> Result<()> {
        let name = contained(name).context("it would leave the folder")?;
        let path = self.root.join(&name);
        let parent = name.parent().unwrap_or(&name);
        self.make_directories(if matches!(kind, Kind::Directory) { &name } else { parent })?;
        if !matches!(kind, Kind::Directory) {
            // An archive that was added to has a later entry replace an earlier one.
            fs::remove_file(&path).or_else(|error| {
                if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
            })?;
        }
        match kind {
            Kind::Directory => {}
            Kind::File { bytes, mode } => {
                self.bytes = self.bytes.saturating_add(bytes);
                let limit = Resource::Memory.show(self.limit_bytes >> 20);
                ensure!(
                    self.bytes <= self.limit_bytes,
                    "the archive unpacks to more than this node's --max-file-size of {limit}"
                );
                let written = io::copy(
                    &mut content.take(bytes + 1),
                    &mut create_file(&path, mode & 0o100 != 0)?,
                )?;
                ensure!(written == bytes, "it is not the size that it claims");
            }
            Kind::Symlink(target) => {
                // A `..` after a name could pass through another link, so only leading ones count as safe.
                let parts = || target.components().filter(|part| *part != Component::CurDir);
                let ups = parts().take_while(|part| *part == Component::ParentDir).count();
                let stays_inside = ups <= parent.components().count()
                    && parts().skip(ups).all(|part| matches!(part, Component::Normal(_)));
                ensure!(stays_inside, "it is a link that would leave the folder");
                std::os::unix::fs::symlink(target, path)?;
            }
            Kind::HardLink(target) => {
                let target =
                    contained(&target).context("it is a link that would leave the folder")?;
                self.make_directories(target.parent().unwrap_or(&target))?;
                // A symbolic link would point somewhere else from another depth.
                ensure!(
                    self.root.join(&target).symlink_metadata()?.is_file(),
                    "it is a hard link to something that is not a file"
                );
                fs::hard_link(self.root.join(target), path)?;
            }
        }
        Ok(())
    }

    /// Makes each directory on the way, and refuses to pass through a link.
    fn make_directories(&self, relative: &Path) -> Result<()> {
        ensure!(
            relative.components().count() <= MAX_DEPTH,
            "it is more than {MAX_DEPTH} folders deep"
        );
        let mut path = self.root.to_owned();
        for part in relative {
            path.push(part);
            match path.symlink_metadata() {
                Ok(metadata) => ensure!(metadata.is_dir(), "it lies under a link or a file"),
                Err(_) => fs::create_dir(&path)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// Entries are `NAME=CONTENT`, `NAME->TARGET` for a symbolic link, or `NAME=>TARGET` for a hard one.
    fn tar_of(entries: &[&str]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for entry in entries {
            let kinds =
                [("->", EntryType::Symlink), ("=>", EntryType::Link), ("=", EntryType::Regular)];
            let (kind, (name, rest)) = kinds
                .into_iter()
                .find_map(|(mark, kind)| Some((kind, entry.split_once(mark)?)))
                .unwrap();
            let (target, content) =
                if kind == EntryType::Regular { ("", rest) } else { (rest, "") };
            let mut header = tar::Header::new_gnu();
            // Written directly, since the library would not make such names.
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(kind);
            header.set_mode(0o4755);
            header.set_size(content.len() as u64);
            header.set_cksum();
            archive.append(&header, content.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn zip_of(name: &str, content: &[u8]) -> Vec<u8> {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(content).unwrap();
        archive.finish().unwrap().into_inner()
    }

    fn gzipped(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    fn unpacked(archive: Vec<u8>) -> (tempfile::TempDir, Result<PathBuf, String>) {
        let outer = tempfile::tempdir().unwrap();
        let folder = outer.path().join("folder");
        fs::create_dir(&folder).unwrap();
        let result = unpack(Cursor::new(archive), &folder, 1 << 20);
        assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 1, "something left the folder");
        (outer, result.map(|()| folder).map_err(|error| format!("{error:#}")))
    }

    #[test]
    fn each_format_unpacks_with_its_links_and_without_its_set_uid_bits() {
        let tar = tar_of(&[
            "./lib/real=old",
            "lib/real=hi",
            "lib/hard=>lib/real",
            "bin/tool->../lib/hard",
        ]);
        for (archive, mode) in
            [(gzipped(&tar), 0o700), (tar, 0o700), (zip_of("bin\\tool", b"hi"), 0o600)]
        {
            let (_outer, folder) = unpacked(archive);
            let tool = folder.unwrap().join("bin/tool");
            assert_eq!(
                (
                    fs::read_to_string(&tool).unwrap().as_str(),
                    tool.metadata().unwrap().permissions().mode() & 0o7777
                ),
                ("hi", mode)
            );
        }
    }

    #[test]
    fn no_entry_can_leave_the_folder() {
        for archive in [
            tar_of(&["../out=x"]),
            tar_of(&["/out=x"]),
            tar_of(&["up->..", "up/out=x"]),
            tar_of(&["root->/"]),
            tar_of(&["here->.", "up->here/.."]),
            tar_of(&["here->.", "here/up->.."]),
            tar_of(&["a/up->..", "up=>a/up"]),
            tar_of(&["copy=>../out"]),
            zip_of("../out", b"x"),
            zip_of("..\\out", b"x"),
        ] {
            assert!(unpacked(archive).1.unwrap_err().starts_with("the entry"));
        }
    }

    #[test]
    fn an_archive_that_is_too_large_or_damaged_is_refused_with_the_cause() {
        let half = format!("a={}", "0".repeat(600_000));
        let mut corrupt = gzipped(&tar_of(&["a=b"]));
        let checksum = corrupt.len() - 8;
        corrupt[checksum] ^= 1;
        for (archive, cause) in [
            (corrupt, "checksum"),
            (Vec::new(), "empty"),
            (zip_of("zeros", &vec![0; 2 << 20]), "--max-file-size of 1MiB"),
            (gzipped(&tar_of(&[&half, &half.replace('a', "b")])), "--max-file-size of 1MiB"),
            (tar_of(&[&half])[..1000].to_vec(), "not the size that it claims"),
            (b"<html>not found</html>".to_vec(), "not a whole tar"),
        ] {
            let message = unpacked(archive).1.unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
