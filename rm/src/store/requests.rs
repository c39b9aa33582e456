//! Keeps the large fields of a request out of its line, so that a change to a small one writes little.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use creel_common::constraint::Constraint;
use creel_common::ids::AppId;
use creel_common::launch::LaunchSpec;
use creel_common::resource_request::Terms;
use creel_common::sparse::Sparse;
use creel_scheduler::{Definition, RequestRecord};
use serde::Serialize;

use super::bundles::append;
use super::database::Db;
use super::parts::{PartReader, PartWriter, is_large};

/// The digest of each field that is stored as a part, by the field's name.
pub type Digests = BTreeMap<String, String>;

const NODES: &str = "nodes";
/// The spec, less its files if those are a part of their own.
const LAUNCH: &str = "launch";
const FILES: &str = "files";

/// A record as its line has it.
pub struct StoredRequest<'a> {
    /// Each field in `parts` has its default here.
    pub record: Cow<'a, RequestRecord>,
    pub parts: Digests,
}

/// A field that can be large.
trait Field {
    /// Its digest, if it is large enough to be a part.
    fn set_apart(&self, app: AppId, writer: &mut PartWriter<'_>) -> Option<String>;
}

fn add_if_large(value: &impl Serialize, app: AppId, writer: &mut PartWriter<'_>) -> Option<String> {
    is_large(value).then(|| writer.add(app, value))
}

impl<T: Serialize + PartialEq + 'static> Field for Sparse<Vec<T>> {
    fn set_apart(&self, app: AppId, writer: &mut PartWriter<'_>) -> Option<String> {
        self.first().and_then(|_| add_if_large(self, app, writer))
    }
}

impl<T: Serialize + Send + Sync + 'static> Field for Arc<[T]> {
    fn set_apart(&self, app: AppId, writer: &mut PartWriter<'_>) -> Option<String> {
        self.first().and_then(|_| writer.once(app, self, |writer| add_if_large(self, app, writer)))
    }
}

impl<T: Serialize + Send + Sync + 'static> Field for Option<Arc<T>> {
    fn set_apart(&self, app: AppId, writer: &mut PartWriter<'_>) -> Option<String> {
        let value = self.as_ref()?;
        writer.once(app, value, |writer| add_if_large(value, app, writer))
    }
}

impl Field for Option<Constraint> {
    fn set_apart(&self, app: AppId, writer: &mut PartWriter<'_>) -> Option<String> {
        add_if_large(self.as_ref()?, app, writer)
    }
}

/// Lists the fields of `Terms` that can be large, but for `launch`. The names are stored.
macro_rules! large_fields {
    ($($name:literal: $($field:ident).+,)+) => {
        fn set_fields_apart(terms: &mut Cow<'_, Terms>, app: AppId, writer: &mut PartWriter<'_>) -> Digests {
            let mut parts = Digests::new();
            $(if let Some(digest) = terms.$($field).+.set_apart(app, writer) {
                terms.to_mut().$($field).+ = Default::default();
                parts.insert($name.to_owned(), digest);
            })+
            parts
        }

        fn put_field_back(terms: &mut Terms, name: &str, digest: &str, reader: &mut PartReader) -> Result<()> {
            match name {
                $($name => terms.$($field).+ = reader.get(digest)?,)+
                _ => bail!("a stored request has the unknown part {name}"),
            }
            Ok(())
        }
    };
}

large_fields! {
    "racks": racks,
    "avoid_nodes": avoid_nodes,
    "needs_labels": needs_labels,
    "needs_capabilities": needs_capabilities,
    "caps": caps,
    "constraint": hardware.constraint,
    "prefer": hardware.prefer,
    "prefer_cached": prefer_cached,
}

/// The terms without their large fields, if they have any, and the digests of those.
fn split(
    whole: &Arc<Terms>,
    app: AppId,
    writer: &mut PartWriter<'_>,
) -> (Option<Arc<Terms>>, Digests) {
    let mut terms = Cow::Borrowed(&**whole);
    let mut parts = set_fields_apart(&mut terms, app, writer);
    if let Some(spec) = &whole.launch {
        // Tasks that differ in their commands still send the same files.
        let files = spec.files.set_apart(app, writer);
        let rest = || match files {
            Some(_) => Arc::new(LaunchSpec { files: Arc::default(), ..LaunchSpec::clone(spec) }),
            None => spec.clone(),
        };
        let launch = writer.once(app, spec, |writer| add_if_large(&rest(), app, writer));
        if launch.is_some() || files.is_some() {
            terms.to_mut().launch = launch.is_none().then(rest);
        }
        parts.extend(launch.map(|digest| (LAUNCH.to_owned(), digest)));
        parts.extend(files.map(|digest| (FILES.to_owned(), digest)));
    }
    ((!parts.is_empty()).then(|| Arc::new(terms.into_owned())), parts)
}

pub async fn write_requests(
    db: &mut Db<'_>,
    writer: &mut PartWriter<'_>,
    records: &[RequestRecord],
) -> Result<()> {
    let mut lines = Vec::with_capacity(records.len());
    // The asks of one call mostly share their terms.
    let (mut last_split, mut small_terms, mut parts_of_terms) = (None, None, Digests::new());
    for whole in records {
        let (app, mut record, mut parts) = (whole.app, Cow::Borrowed(whole), Digests::new());
        if let Some(Definition { nodes, terms }) = &whole.definition {
            let these = Some((app, Arc::as_ptr(terms).addr()));
            if last_split != these {
                (small_terms, parts_of_terms) = split(terms, app, writer);
                last_split = these;
            }
            parts.clone_from(&parts_of_terms);
            let digest = nodes.set_apart(app, writer);
            if digest.is_some() || small_terms.is_some() {
                record.to_mut().definition = Some(Definition {
                    nodes: if digest.is_some() { Arc::default() } else { nodes.clone() },
                    terms: small_terms.as_ref().unwrap_or(terms).clone(),
                });
            }
            parts.extend(digest.map(|digest| (NODES.to_owned(), digest)));
        }
        lines.push(StoredRequest { record, parts });
    }
    append(db, &lines).await
}

/// The records with their large fields back in place. Equal ones share their memory.
pub async fn with_parts(
    db: &mut Db<'_>,
    app: AppId,
    lines: Vec<StoredRequest<'_>>,
) -> Result<Vec<RequestRecord>> {
    let digests = lines.iter().flat_map(|line| line.parts.values().map(String::as_str)).collect();
    let mut joiner = Joiner {
        reader: PartReader::read(db, app, digests).await?,
        specs: BTreeMap::new(),
        last_terms: BTreeMap::new(),
    };
    let whole = |StoredRequest { record, mut parts }: StoredRequest<'_>| {
        let mut record = record.into_owned();
        if let Some(Definition { nodes, terms }) = &mut record.definition {
            if let Some(digest) = parts.remove(NODES) {
                *nodes = joiner.reader.get(&digest)?;
            }
            if !parts.is_empty() {
                *terms = joiner.terms(terms, parts)?;
            }
        }
        Ok(record)
    };
    lines.into_iter().map(whole).collect()
}

struct Joiner {
    reader: PartReader,
    /// By the digests of the rest and of the files.
    specs: BTreeMap<[String; 2], Arc<LaunchSpec>>,
    /// The last terms that had these parts, without them and with them.
    last_terms: BTreeMap<Digests, [Arc<Terms>; 2]>,
}

impl Joiner {
    fn terms(&mut self, small: &Arc<Terms>, parts: Digests) -> Result<Arc<Terms>> {
        if let Some([_, whole]) = self.last_terms.get(&parts).filter(|[last, _]| last == small) {
            return Ok(whole.clone());
        }
        let mut terms = Terms::clone(small);
        for (name, digest) in
            parts.iter().filter(|(name, _)| ![LAUNCH, FILES].contains(&name.as_str()))
        {
            put_field_back(&mut terms, name, digest, &mut self.reader)?;
        }
        terms.launch = match [LAUNCH, FILES].map(|name| parts.get(name)) {
            [None, None] => terms.launch,
            [Some(rest), None] => Some(self.reader.get(rest)?),
            [None, Some(files)] => Some(self.with_files(terms.launch.unwrap_or_default(), files)?),
            [Some(rest), Some(files)] => {
                let key = [rest.clone(), files.clone()];
                if !self.specs.contains_key(&key) {
                    let rest = self.reader.get(rest)?;
                    let spec = self.with_files(rest, files)?;
                    self.specs.insert(key.clone(), spec);
                }
                self.specs.get(&key).cloned()
            }
        };
        let whole = Arc::new(terms);
        self.last_terms.insert(parts, [small.clone(), whole.clone()]);
        Ok(whole)
    }

    fn with_files(&mut self, mut spec: Arc<LaunchSpec>, digest: &str) -> Result<Arc<LaunchSpec>> {
        Arc::make_mut(&mut spec).files = self.reader.get(digest)?;
        Ok(spec)
    }
}
