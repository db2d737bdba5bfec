//! Text in the fixed-size fields of C structs.

use std::ffi::c_char;

/// Reads a field up to its NUL, or all of it if it has none.
pub(crate) fn from_field(field: &[c_char]) -> String {
    let bytes = field.iter().map(|byte| byte.to_ne_bytes()[0]);
    String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>()).into_owned()
}

/// As much of the text as fits ahead of a NUL.
pub(crate) fn to_field<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = text[..text.floor_char_boundary(N - 1)].bytes();
    std::array::from_fn(|_| c_char::from_ne_bytes([bytes.next().unwrap_or(0)]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_is_cut_between_letters() {
        assert_eq!(from_field(&to_field::<8>("rxe0")), "rxe0");
        assert_eq!(from_field(&to_field::<4>("rxe0")), "rxe");
        assert_eq!(from_field(&to_field::<4>("GP™")), "GP");
    }
}
