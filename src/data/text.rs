//! Users' names and ids, written so that they stay text in the program that opens them.

/// A CSV cell that no spreadsheet takes for a formula. Quoting is left to the CSV writer.
pub fn csv(text: &str) -> String {
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text.to_owned() }
}

/// Text for one line or table cell of Markdown.
pub fn markdown(text: &str) -> String {
    escape(text, |c| "\\`*_[]<>|~&$#".contains(c).then(|| format!("\\{c}")))
}

/// Text for one line or table cell of LaTeX.
pub fn latex(text: &str) -> String {
    escape(text, |c| match c {
        '&' | '%' | '$' | '#' | '_' | '{' | '}' => Some(format!("\\{c}")),
        // After `\\` or a rule, these would be read as its arguments.
        '[' | ']' | '*' => Some(format!("{{{c}}}")),
        '\\' => Some("\\textbackslash{}".into()),
        '~' => Some("\\textasciitilde{}".into()),
        '^' => Some("\\textasciicircum{}".into()),
        '<' => Some("\\textless{}".into()),
        '>' => Some("\\textgreater{}".into()),
        '|' => Some("\\textbar{}".into()),
        _ => None,
    })
}

fn escape(text: &str, special: impl Fn(char) -> Option<String>) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).map(|c| special(c).unwrap_or(c.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn special_characters_stay_text() {
        assert_eq!(["=1+1", " @a", "-2", "a=b"].map(csv), ["'=1+1", "' @a", "'-2", "a=b"]);
        assert_eq!(markdown("a|b_c\n<i>"), r"a\|b\_c \<i\>");
        assert_eq!(latex(r"[5%] \input{a_b}"), r"{[}5\%{]} \textbackslash{}input\{a\_b\}");
    }
}
