//! Each table's row, and how it maps to and from the scheduler's record.

mod appended;
mod replaced;

use std::borrow::Cow;

pub use appended::*;
pub use replaced::*;

/// The name of an enum's value.
type Name = Cow<'static, str>;
