//! Parameters from a CSV file: a row of names, and then a row for each task.

use std::str::FromStr;
use std::sync::Arc;

use creel_common::launch::check_param_names;
use creel_common::text::{ParseError, quoted};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rows(Arc<Table>);

#[derive(Debug, Default, PartialEq)]
struct Table {
    text: String,
    names: Vec<String>,
    /// One after another, so that a cell costs only its bytes.
    cells: String,
    ends: Vec<u32>,
}

impl Rows {
    pub const MAX_BYTES: u64 = 16 << 20;

    pub fn names(&self) -> &[String] {
        &self.0.names
    }

    pub fn count(&self) -> u64 {
        (self.0.ends.len() / self.0.names.len()) as u64
    }

    pub fn nth(&self, row: u64) -> impl Iterator<Item = (String, String)> {
        let Table { names, cells, ends, .. } = &*self.0;
        names.iter().zip(row as usize * names.len()..ends.len()).map(|(name, at)| {
            let start = at.checked_sub(1).map_or(0, |before| ends[before]);
            (name.clone(), cells[start as usize..ends[at] as usize].to_owned())
        })
    }
}

fn has_decimal_comma(cell: &str) -> bool {
    cell.contains(',') && !cell.contains('.') && cell.replacen(',', ".", 1).parse::<f64>().is_ok()
}

impl FromStr for Rows {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.len() as u64 > Self::MAX_BYTES {
            return Err(ParseError(format!("the limit is {} MiB", Self::MAX_BYTES >> 20)));
        }
        // No name has any of these, so the first row shows which a spreadsheet has used.
        let first_row = text.trim_start().lines().next().unwrap_or_default();
        let separator = first_row.bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
        let mut reader = csv::ReaderBuilder::new();
        reader.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
        let (mut table, mut last) = (Table { text: text.to_owned(), ..Table::default() }, None);
        for record in reader.from_reader(text.as_bytes()).into_records() {
            let record = record.map_err(|error| ParseError(error.to_string()))?;
            let is_hint = table.names.is_empty() && record.get(0) == Some("sep=");
            if !is_hint && record.iter().any(|cell| !cell.is_empty()) {
                table.add(&record, separator).map_err(|fault| fault_in(text, &record, &fault))?;
                last = Some(record);
            }
        }
        let is_open = |last: &csv::StringRecord| {
            text.matches('"').count() % 2 == 1 && last.iter().any(|cell| cell.contains('\n'))
        };
        if let Some(last) = last.filter(is_open) {
            return Err(fault_in(text, &last, "a quote is never closed"));
        }
        if table.ends.is_empty() {
            return Err(ParseError(
                "it needs a row of names, and then a row for each task".to_owned(),
            ));
        }
        Ok(Self(Arc::new(table)))
    }
}

/// The reader's own line is that of any blank ones before the row.
fn fault_in(text: &str, row: &csv::StringRecord, fault: &str) -> ParseError {
    let rest = text.get(row.position().map_or(0, |it| it.byte() as usize)..).unwrap_or_default();
    let before = &text[..text.len() - rest.trim_start_matches(['\r', '\n']).len()];
    ParseError(format!("line {}: {fault}", before.matches('\n').count() + 1))
}

impl Table {
    fn add(&mut self, row: &csv::StringRecord, separator: u8) -> Result<(), String> {
        // Spreadsheets pad every row to the widest that they have seen.
        let filled = row.len() - row.iter().rev().take_while(|cell| cell.is_empty()).count();
        if self.names.is_empty() {
            self.names = row.iter().take(filled).map(str::to_owned).collect();
            if let Some(number) =
                self.names.iter().find(|name| name.parse::<f64>().is_ok_and(f64::is_finite))
            {
                return Err(format!(
                    "the first row must name the parameters, and {number} is a number"
                ));
            }
            return check_param_names(&self.names).map_err(|problem| problem.detail);
        }
        let names = self.names.len();
        if row.len() < names || filled > names {
            return Err(format!(
                "this row has {} values, and the first has {names} names",
                row.len()
            ));
        }
        for cell in row.iter().take(names) {
            if separator != b',' && has_decimal_comma(cell) {
                return Err(format!(
                    "{} may have a decimal comma; write it with a point, or save the file with commas between its columns",
                    quoted(cell)
                ));
            }
            self.cells.push_str(cell);
            self.ends.push(self.cells.len() as u32);
        }
        Ok(())
    }
}

impl TryFrom<String> for Rows {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<Rows> for String {
    fn from(rows: Rows) -> Self {
        rows.0.text.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<String>, String> {
        let rows: Rows = text.parse().map_err(|error: ParseError| error.0)?;
        let cells = (0..rows.count()).flat_map(|at| rows.nth(at));
        Ok(cells.map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[test]
    fn rows_read_the_same_however_they_were_saved() {
        for text in [
            "lr,model\n0.1,\"a, b\"\n1e-3,\n",
            "\nlr , model\n\n 0.1 ,\"a, b\"\n1e-3,",
            "lr,model,,\n0.1,\"a, b\",,\n1e-3,,,\n,,,\n",
            "sep=;\n\"lr\";\"model\"\n0.1;a, b\n1e-3;\n",
            "lr\tmodel\r0.1\ta, b\r1e-3\t\r",
        ] {
            assert_eq!(
                read(text).unwrap(),
                ["lr=0.1", "model=a, b", "lr=1e-3", "model="],
                "{text}"
            );
        }
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_its_line() {
        for (text, message) in [
            ("lr,seed\n\n\n0.1\n", "line 4: this row has 1 values"),
            ("lr,seed\n0,1,2\n", "line 2: this row has 3 values"),
            ("lr;seed\n0,1;2\n", "line 2: \"0,1\" may have a decimal comma"),
            ("0.1,1\n0.2,2\n", "line 1: the first row must name"),
            ("lr,LR\n1,2\n", "have one name"),
            ("learning rate\n1\n", "a parameter's name"),
            ("a\n\"x\ny\nz\n", "line 2: a quote is never closed"),
            ("lr\n", "a row for each task"),
        ] {
            assert!(read(text).unwrap_err().contains(message), "{text}: {:?}", read(text));
        }
    }
}
