"""Models of the joint distribution: the Gaussian classifiers, naive Bayes and belief networks."""

from jaxsl.registry import FIT_FIELDS, Command, Effect, Learner, Option, Saved


def _priors(text: str) -> list[float]:
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise ValueError(f"--priors must list one number per class, such as 0.7,0.3; got {text!r}.") from None


_SHRINKAGE = Option("shrinkage", float, "Shrink the covariances of lda or qda, from 0 to 1.")
_GAUSSIAN = (
    Option("priors", str, "Class priors, in the sorted order of the labels.", metavar="P,P", convert=_priors),
    Option("ddof", int, "1 for unbiased class covariances. Default: 0."),
)


LEARNER = Learner(
    saved={
        "LDA": Saved(".discriminants:LDA", "n_classes dtype priors shrinkage ddof"),
        "QDA": Saved(".discriminants:QDA", "n_classes dtype priors shrinkage ddof"),
        "NearestMean": Saved(".discriminants:NearestMean", "n_classes dtype"),
        "NaiveBayes": Saved(".naive_bayes:NaiveBayes", "n_classes dtype priors ddof categorical smoothing levels"),
        "GaussianParams": Saved(".gaussian:GaussianParams", "means whitener logits centre tables levels"),
        "BeliefNetwork": Saved(".belief_network:BeliefNetwork", "_tables _nodes _target smoothing dtype n_classes"),
        "_Node": Saved(".belief_network:_Node", "name family states column levels declared"),
        "FittedClasses": Saved(".results:FittedClasses", "n_train n_test stratify _model _params _labels _schema"),
        "GaussianFit": Saved(".results:GaussianFit", FIT_FIELDS),
        "NetworkFit": Saved(".results:NetworkFit", FIT_FIELDS),
    },
    commands={
        "lda": Command(".discriminants:LDA", "classification", (_SHRINKAGE, *_GAUSSIAN)),
        "qda": Command(".discriminants:QDA", "classification", (_SHRINKAGE, *_GAUSSIAN)),
        "naive-bayes": Command(
            ".naive_bayes:NaiveBayes",
            "classification",
            (*_GAUSSIAN, Option("smoothing", float, "Added to the counts of categories. Default: 1.")),
            takes_categorical=True,
        ),
        "nearest-mean": Command(".discriminants:NearestMean", "classification"),
    },
    effects={"shrinkage": Effect("penalty", +1), "smoothing": Effect("penalty", +1)},
)
