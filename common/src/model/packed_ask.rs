//! An ask as one of very many is kept until its turn comes.

use crate::model::ids::RequestId;
use crate::model::resource_request::Ask;
use crate::with_ask_fields;

with_ask_fields! {
    enum Field
}

/// It has room only for the fields that it names. An [`Ask`] takes about 400 bytes, whatever it names.
#[derive(Debug, Clone)]
pub struct PackedAsk {
    id: RequestId,
    fields: Box<[Field]>,
}

impl PackedAsk {
    /// What unpacking it frees, in the end.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.fields)
    }
}

impl From<Ask> for PackedAsk {
    fn from(mut ask: Ask) -> Self {
        Self { fields: Field::take_all(&mut ask), id: ask.id }
    }
}

impl From<PackedAsk> for Ask {
    fn from(PackedAsk { id, fields }: PackedAsk) -> Self {
        let mut ask = Self::new(id);
        fields.into_iter().for_each(|field| field.put_in(&mut ask));
        ask
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_ask_comes_back_as_it_was() {
        for fields in [
            json!({"id": "a"}),
            json!({"id": "a", "count": 2, "nodes": [], "same_rack": false, "launch": {"command": ["b"]}}),
        ] {
            let ask: Ask = serde_json::from_value(fields).unwrap();
            assert_eq!(Ask::from(PackedAsk::from(ask.clone())), ask);
        }
    }
}
