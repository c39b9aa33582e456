//! Resources multiplied by time: what usage is accounted in.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};

use super::{BUILT_IN, Resource, Resources};

/// Each resource's stored steps times milliseconds, so that sums are exact. Its JSON is in seconds.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ResourceSeconds {
    built_in: [u128; 5],
    /// Never zero, so that equal amounts compare equal.
    custom: BTreeMap<Arc<str>, u128>,
}

impl ResourceSeconds {
    #[inline]
    pub fn add_held(&mut self, size: &Resources, millis: u64) {
        self.apply(size, millis, u128::saturating_add);
    }

    #[inline]
    pub fn subtract_held(&mut self, size: &Resources, millis: u64) {
        self.apply(size, millis, u128::saturating_sub);
    }

    #[inline]
    fn apply(&mut self, size: &Resources, millis: u64, operation: impl Fn(u128, u128) -> u128) {
        let held = |amount: u64| u128::from(amount) * u128::from(millis);
        for (total, amount) in self.built_in.iter_mut().zip(size.built_in) {
            *total = operation(*total, held(amount));
        }
        for (name, amount) in size.custom() {
            let resource = Resource::Custom(name.clone());
            self.set(&resource, operation(self.exact(&resource), held(*amount)));
        }
    }

    pub fn add(&mut self, other: &Self) {
        other.iter().for_each(|(it, more)| self.set(&it, self.exact(&it).saturating_add(more)));
    }

    pub fn subtract(&mut self, other: &Self) {
        other.iter().for_each(|(it, less)| self.set(&it, self.exact(&it).saturating_sub(less)));
    }

    pub fn times(&self, factor: f64) -> Self {
        self.iter().map(|(resource, amount)| (resource, (amount as f64 * factor) as u128)).collect()
    }

    /// The largest fraction that this is, in any one resource, of holding `total` for `millis`.
    pub fn dominant_share(&self, total: &Resources, millis: u64) -> f64 {
        let share = |(it, all): (Resource, u64)| self.exact(&it) as f64 / all as f64;
        total.iter().filter(|(_, all)| *all > 0).map(share).fold(0.0, f64::max) / millis as f64
    }

    /// In the resource's own unit: CPU-seconds, or MiB-seconds.
    pub fn seconds(&self, resource: &Resource) -> f64 {
        (self.exact(resource) / u128::from(resource.scale())) as f64 / 1000.0
    }

    /// The resources that are not zero, in steps times milliseconds.
    pub fn iter(&self) -> impl Iterator<Item = (Resource, u128)> {
        let custom = self.custom.iter().map(|(name, it)| (Resource::Custom(name.clone()), *it));
        BUILT_IN.into_iter().zip(self.built_in).filter(|(_, amount)| *amount > 0).chain(custom)
    }

    fn exact(&self, resource: &Resource) -> u128 {
        self.iter().find(|(known, _)| known == resource).map_or(0, |(_, amount)| amount)
    }

    fn set(&mut self, resource: &Resource, amount: u128) {
        match (BUILT_IN.iter().position(|known| known == resource), resource) {
            (Some(at), _) => self.built_in[at] = amount,
            (None, Resource::Custom(name)) if amount > 0 => {
                self.custom.insert(name.clone(), amount);
            }
            (None, _) => drop(self.custom.remove(resource.name())),
        }
    }
}

impl FromIterator<(Resource, u128)> for ResourceSeconds {
    fn from_iter<I: IntoIterator<Item = (Resource, u128)>>(amounts: I) -> Self {
        let mut all = Self::default();
        amounts.into_iter().for_each(|(resource, amount)| all.set(&resource, amount));
        all
    }
}

impl Serialize for ResourceSeconds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let others = self.iter().map(|(it, _)| it).filter(|it| *it > Resource::Memory);
        let shown = [Resource::Cpu, Resource::Memory].into_iter().chain(others);
        serializer.collect_map(shown.map(|resource| (resource.clone(), self.seconds(&resource))))
    }
}

impl<'de> Deserialize<'de> for ResourceSeconds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let exact = |(resource, seconds): (Resource, f64)| {
            let amount =
                ((seconds * 1000.0).round() as u128).saturating_mul(resource.scale().into());
            (resource, amount)
        };
        Ok(BTreeMap::deserialize(deserializer)?.into_iter().map(exact).collect())
    }
}

impl utoipa::PartialSchema for ResourceSeconds {
    fn schema() -> RefOr<Schema> {
        let description = "What was held, times the seconds from grant to completion. Memory and `disk_mib` are in MiB-seconds.";
        ObjectBuilder::new()
            .description(Some(description))
            .additional_properties(Some(ObjectBuilder::new().schema_type(Type::Number)))
            .into()
    }
}

impl utoipa::ToSchema for ResourceSeconds {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_written_in_seconds_and_sums_leave_no_trace() {
        let size = serde_json::from_str(r#"{"cpu": 0.5, "memory": 1024, "licences": 2}"#).unwrap();
        let mut held = ResourceSeconds::default();
        held.add_held(&size, 1500);
        let json = serde_json::to_string(&held).unwrap();
        assert_eq!(json, r#"{"cpu":0.75,"memory":1536.0,"licences":3.0}"#);
        assert_eq!(serde_json::from_str::<ResourceSeconds>(&json).unwrap(), held);
        held.subtract_held(&size, 1500);
        assert_eq!(held, ResourceSeconds::default());
    }
}
