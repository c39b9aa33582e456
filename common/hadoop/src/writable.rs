//! Numbers and byte strings, as Hadoop wrote them before it took up protobuf.

/// Hadoop's own varint, where it is not negative: a small number, or how many bytes follow.
pub fn count(input: &mut &[u8]) -> Option<usize> {
    match input.split_off_first()?.cast_signed() {
        small @ 0.. => Some(small as usize),
        mark @ -116..=-113 => {
            let digits = input.split_off(..(-112 - mark) as usize)?;
            Some(digits.iter().fold(0, |number, digit| number << 8 | usize::from(*digit)))
        }
        _ => None,
    }
}

pub fn counted(input: &mut &[u8]) -> Option<Vec<u8>> {
    let length = count(input)?;
    input.split_off(..length).map(Vec::from)
}

pub fn write_count(output: &mut Vec<u8>, count: usize) {
    let digits = count.to_be_bytes();
    let digits = &digits[(count | 1).leading_zeros() as usize / 8..];
    if count > i8::MAX as usize {
        output.push((-112 - digits.len() as i8).cast_unsigned());
    }
    output.extend(digits);
}

pub fn write_counted(output: &mut Vec<u8>, bytes: &[u8]) {
    write_count(output, bytes.len());
    output.extend(bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_written_as_hadoop_writes_them() {
        let cases: [(usize, &[u8]); 5] = [
            (0, b"\0"),
            (127, b"\x7f"),
            (128, b"\x8f\x80"),
            (256, b"\x8e\x01\0"),
            (1 << 16, b"\x8d\x01\0\0"),
        ];
        for (count, expected) in cases {
            let mut written = Vec::new();
            write_count(&mut written, count);
            assert_eq!(written, expected);
        }
    }
}
