//! Which parts of a node's resources a constraint selects, and how `prefer` ranks them.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use creel_common::constraint::{Constraint, Key, Preference};
use creel_common::labels::Labels;
use creel_common::resource_request::HardwareNeeds;
use creel_common::resources::Resource;
use smallvec::SmallVec;

use super::Machine;
use crate::keys::work::charge;

/// A constraint that would have to be tried on more combinations of parts than this matches nothing.
const MOST_COMBINATIONS: usize = 512;

/// One for each item of `prefer`. Higher is better, and `None` is not met.
pub type Scores = SmallVec<[Option<i64>; 2]>;

pub fn steps_to_evaluate(bytes: usize) -> usize {
    // Reading a node's labels mostly waits for memory.
    4 + bytes / 4
}

type Chosen<'a> = [(&'a Resource, &'a Labels)];

pub struct Selection<'a> {
    machine: &'a Machine,
    prefer: &'a [Preference],
    /// For each resource that the constraint reads, whether each part is selected.
    selected: BTreeMap<&'a Resource, Vec<bool>>,
    /// Choosing GPUs reads these again and again.
    gpu_scores: OnceCell<Vec<Scores>>,
}

impl Machine {
    /// A label of the chosen part of a resource, or of the node, or else its name, its rack or an amount that it offers.
    fn value<'a>(&'a self, key: &Key, chosen: &Chosen<'a>) -> Option<Cow<'a, str>> {
        let node = &self.description;
        let of_part = key.of_resource.as_ref().and_then(|(resource, key)| {
            chosen.iter().find(|(known, _)| *known == resource)?.1.get(key)
        });
        of_part.or_else(|| node.labels.get(&key.whole)).map(Cow::from).or_else(|| {
            match key.whole.as_str() {
                "name" => Some(node.name.as_str().into()),
                "rack" => Some(node.rack.as_str().into()),
                "address" => Some(node.address.as_str().into()),
                name => {
                    let resource: Resource = name.parse().ok()?;
                    let amount = Some(self.capacity.get(&resource)).filter(|amount| *amount > 0)?;
                    let scale = resource.scale();
                    // Writing a fraction takes far longer.
                    Some(Cow::Owned(match amount % scale {
                        0 => (amount / scale).to_string(),
                        _ => (amount as f64 / scale as f64).to_string(),
                    }))
                }
            }
        })
    }

    /// The resources with parts here that `keys` read.
    fn read_by<'a>(&'a self, keys: &[Key]) -> SmallVec<[&'a Resource; 2]> {
        charge(keys.len() / 8);
        let read = || keys.iter().filter_map(|key| key.of_resource.as_ref());
        self.parts.keys().filter(|resource| read().any(|(it, _)| it == *resource)).collect()
    }

    pub fn meets(&self, constraint: &Constraint) -> bool {
        self.meets_as_whole(constraint).unwrap_or_else(|| self.selected_by(constraint).is_some())
    }

    /// `None` if the constraint may read labels of the node's resources.
    pub fn meets_as_whole(&self, constraint: &Constraint) -> Option<bool> {
        charge(steps_to_evaluate(constraint.bytes()));
        let mut read = constraint.keys().iter().filter_map(|key| key.of_resource.as_ref());
        let is_whole = read.all(|(resource, _)| !self.parts.contains_key(resource));
        is_whole.then(|| constraint.holds(&|key: &Key| self.value(key, &[])))
    }

    pub(super) fn select<'a>(&'a self, hardware: &'a HardwareNeeds) -> Option<Selection<'a>> {
        let selected = hardware
            .constraint
            .as_ref()
            .map_or(Some(BTreeMap::new()), |constraint| self.selected_by(constraint))?;
        Some(Selection {
            machine: self,
            prefer: &hardware.prefer,
            selected,
            gpu_scores: OnceCell::new(),
        })
    }

    /// Parts such that the constraint holds whichever of them are taken together. With only `&&`
    /// between resources, that is every part that matches.
    fn selected_by(&self, constraint: &Constraint) -> Option<BTreeMap<&Resource, Vec<bool>>> {
        let resources = self.read_by(constraint.keys());
        // Parts that agree in every label that is read are one kind, and are tried once.
        let kinds = |resource: &&Resource| {
            let read = |at: usize| {
                charge(1 + constraint.keys().len());
                let keys = constraint.keys().iter().filter_map(|key| key.of_resource.as_ref());
                keys.map(|(_, key)| self.parts[*resource][at].labels.get(key)).collect::<Vec<_>>()
            };
            let mut firsts = BTreeMap::new();
            (0..self.parts[*resource].len())
                .map(|at| *firsts.entry(read(at)).or_insert(at))
                .collect::<Vec<usize>>()
        };
        let kind_of: Vec<Vec<usize>> = resources.iter().map(kinds).collect();
        let all: Vec<Vec<usize>> = kind_of
            .iter()
            .map(|kinds| (0..kinds.len()).filter(|at| kinds[*at] == *at).collect())
            .collect();
        let holds = |combination: &[usize]| {
            charge(steps_to_evaluate(constraint.bytes()));
            let chosen: Vec<_> = resources
                .iter()
                .zip(combination)
                .map(|(resource, at)| (*resource, &self.parts[*resource][*at].labels))
                .collect();
            constraint.holds(&|key: &Key| self.value(key, &chosen))
        };
        let first = combinations(&all)?.find(|combination| holds(combination))?;
        let mut taken = Vec::from_iter(first.into_iter().map(|kind| vec![kind]));
        for (at, kinds) in all.iter().enumerate() {
            let mut trial = taken.clone();
            let goes_with_the_rest = |kind: &usize| {
                trial[at] = vec![*kind];
                combinations(&trial)
                    .is_some_and(|mut each| each.all(|combination| holds(&combination)))
            };
            taken[at] = kinds.iter().copied().filter(goes_with_the_rest).collect();
        }
        let selected = kind_of
            .iter()
            .zip(&taken)
            .map(|(kinds, taken)| kinds.iter().map(|kind| taken.contains(kind)).collect());
        Some(resources.iter().copied().zip(selected).collect())
    }
}

/// One item from each list, in every way.
fn combinations(lists: &[Vec<usize>]) -> Option<impl Iterator<Item = Vec<usize>>> {
    let count = lists
        .iter()
        .try_fold(1_usize, |count, list| count.checked_mul(list.len()))
        .filter(|count| *count <= MOST_COMBINATIONS)?;
    Some((0..count).map(|mut rest| {
        let item = |list: &Vec<usize>| {
            let at = rest % list.len();
            rest /= list.len();
            list[at]
        };
        lists.iter().map(item).collect()
    }))
}

impl<'a> Selection<'a> {
    pub fn has(&self, resource: &Resource, part: usize) -> bool {
        self.selected.get(resource).is_none_or(|selected| selected[part])
    }

    pub fn has_all(&self, resource: &Resource) -> bool {
        self.selected
            .get(resource)
            .is_none_or(|selected| selected.iter().all(|is_selected| *is_selected))
    }

    /// Whether it tells the parts of `resource` apart.
    pub fn is_about(&self, resource: &Resource) -> bool {
        let reads_it = |it: &Preference| self.machine.read_by(it.keys()).contains(&resource);
        self.selected.contains_key(resource) || self.prefer.iter().any(reads_it)
    }

    fn parts(&self, resource: &Resource) -> impl Iterator<Item = usize> {
        (0..self.machine.parts.get(resource).map_or(0, Vec::len))
            .filter(move |at| self.has(resource, *at))
    }

    pub fn best_first(&self, resource: &Resource) -> Vec<usize> {
        let mut parts: Vec<usize> = self.parts(resource).collect();
        match resource {
            _ if self.prefer.is_empty() => {}
            Resource::Gpu => parts.sort_by_key(|at| Reverse(&self.gpu_scores()[*at])),
            _ => parts.sort_by_cached_key(|at| Reverse(self.score_part(resource, *at))),
        }
        parts
    }

    /// The same with only the best parts of `resource`, if some are worse.
    pub fn best_only(&self, resource: &'a Resource) -> Option<Self> {
        let score = |at| self.scores_of_part(resource, at);
        let best = self.parts(resource).take_while(|_| !self.prefer.is_empty()).map(score).max()?;
        self.parts(resource).find(|at| score(*at) != best)?;
        let is_best = |at| self.has(resource, at) && score(at) == best;
        let mut selected = self.selected.clone();
        selected.insert(resource, (0..self.machine.parts[resource].len()).map(is_best).collect());
        Some(Self { selected, gpu_scores: OnceCell::new(), ..*self })
    }

    pub fn scores_of_part(&self, resource: &Resource, part: usize) -> Scores {
        match resource {
            _ if self.prefer.is_empty() => Scores::new(),
            Resource::Gpu => self.gpu_scores()[part].clone(),
            _ => self.score_part(resource, part),
        }
    }

    pub fn gpu_scores(&self) -> &[Scores] {
        self.gpu_scores.get_or_init(|| {
            let gpus = 0..self.machine.parts.get(&Resource::Gpu).map_or(0, Vec::len);
            let keys = self.prefer.iter().flat_map(Preference::keys).inspect(|_| charge(1));
            let mut read = keys.filter_map(|key| Some(&key.of_resource.as_ref()?.1));
            if gpus.is_empty()
                || read.any(|key| self.machine.keys_that_tell_gpus_apart.contains(key))
            {
                gpus.map(|at| self.score_part(&Resource::Gpu, at)).collect()
            } else {
                vec![self.score_part(&Resource::Gpu, 0); gpus.len()]
            }
        })
    }

    fn score_part(&self, resource: &Resource, part: usize) -> Scores {
        self.prefer
            .iter()
            .map(|preference| self.score(preference, Some((resource, part))))
            .collect()
    }

    /// An item is judged by the worst part taken of the first resource that it reads or, if none
    /// is taken, by the best that is selected. One that is not pinned takes every CPU.
    pub fn scores_of(&self, picks: &BTreeMap<Resource, Vec<usize>>) -> Scores {
        let score = |(item, preference): (usize, &Preference)| {
            let Some(resource) = self.machine.read_by(preference.keys()).first().copied() else {
                return self.score(preference, None);
            };
            let of = |part: usize| match resource {
                Resource::Gpu => self.gpu_scores()[part][item],
                _ => self.score(preference, Some((resource, part))),
            };
            picks
                .get(resource)
                .and_then(|picks| picks.iter().copied().map(of).min())
                .or_else(|| {
                    let all = self.parts(resource).map(of);
                    if *resource == Resource::Cpu { all.min() } else { all.max() }
                })
                .flatten()
        };
        self.prefer.iter().enumerate().map(score).collect()
    }

    /// With `fixed` for its resource, and the first selected part of any other.
    fn score(&self, preference: &Preference, fixed: Option<(&Resource, usize)>) -> Option<i64> {
        charge(steps_to_evaluate(preference.bytes()));
        let part = |resource| {
            fixed
                .filter(|(fixed, _)| *fixed == resource)
                .map(|(_, part)| part)
                .or_else(|| self.parts(resource).next())
        };
        let read = self.machine.read_by(preference.keys()).into_iter();
        let chosen: SmallVec<[_; 2]> = read
            .filter_map(|resource| {
                Some((resource, &self.machine.parts[resource][part(resource)?].labels))
            })
            .collect();
        // The bits of a float, turned so that they order as it does.
        let bits = (preference.score(&|key: &Key| self.machine.value(key, &chosen))? + 0.0)
            .to_bits()
            .cast_signed();
        Some(if bits < 0 { bits ^ i64::MAX } else { bits })
    }
}
