"""Models that predict through named variables, which a person can read, question and overrule."""

from fuseline.process import require_pytorch

require_pytorch(__name__)

from fuseline.concepts.activation_vectors import ConceptVector
from fuseline.concepts.answer import Answer, ImpossibleEvidenceError
from fuseline.concepts.bif.reading import read_bif
from fuseline.concepts.bif.writing import write_bif
from fuseline.concepts.conditionals import Conditional, Lazy, Table
from fuseline.concepts.counterfactuals import counterfactual
from fuseline.concepts.curves import intervention_curve
from fuseline.concepts.effects import causal_effect, expected_information
from fuseline.concepts.engines.base import BaseInference
from fuseline.concepts.engines.belief import BeliefPropagationInference
from fuseline.concepts.engines.exact import ExactInference
from fuseline.concepts.engines.forward import ForwardInference
from fuseline.concepts.engines.sampling import AncestralInference, ImportanceInference, RejectionInference
from fuseline.concepts.engines.temperature import Annealing
from fuseline.concepts.engines.variational import VariationalInference
from fuseline.concepts.fitting import fit_tables
from fuseline.concepts.interventions import intervene
from fuseline.concepts.metrics import completeness, score
from fuseline.concepts.models.autoencoders import ConceptBottleneckVAE, ConditionalVAE
from fuseline.concepts.models.base import ConceptModel
from fuseline.concepts.models.bottleneck import ConceptBottleneck
from fuseline.concepts.models.deep_reasoner import DeepConceptReasoner
from fuseline.concepts.models.embedding import ConceptEmbeddingModel
from fuseline.concepts.models.graph import CausalBottleneck, GraphBottleneck
from fuseline.concepts.models.memory_reasoner import ConceptMemoryReasoner
from fuseline.concepts.network import Network
from fuseline.concepts.nodes import Node, Potential
from fuseline.concepts.pgmpy_models import from_pgmpy, to_pgmpy
from fuseline.concepts.plates import Plate
from fuseline.concepts.question import Question
from fuseline.concepts.rebuilding import rebuild
from fuseline.concepts.selection import abstain
from fuseline.concepts.structure.comparison import equivalence_class, graph_distance
from fuseline.concepts.structure.learning import learn_graph
from fuseline.concepts.table_variables import variables_from_table
from fuseline.concepts.variables import Binary, Categorical, Continuous, Embedding, MultivariateNormal, Ordinal
from fuseline.concepts.whitening.layer import ConceptWhitening

__all__ = [
    "AncestralInference",
    "Annealing",
    "Answer",
    "BaseInference",
    "BeliefPropagationInference",
    "Binary",
    "Categorical",
    "CausalBottleneck",
    "ConceptBottleneck",
    "ConceptBottleneckVAE",
    "ConceptEmbeddingModel",
    "ConceptMemoryReasoner",
    "ConceptModel",
    "ConceptVector",
    "ConceptWhitening",
    "Conditional",
    "ConditionalVAE",
    "Continuous",
    "DeepConceptReasoner",
    "Embedding",
    "ExactInference",
    "ForwardInference",
    "GraphBottleneck",
    "ImportanceInference",
    "ImpossibleEvidenceError",
    "Lazy",
    "MultivariateNormal",
    "Network",
    "Node",
    "Ordinal",
    "Plate",
    "Potential",
    "Question",
    "RejectionInference",
    "Table",
    "VariationalInference",
    "abstain",
    "causal_effect",
    "completeness",
    "counterfactual",
    "equivalence_class",
    "expected_information",
    "fit_tables",
    "from_pgmpy",
    "graph_distance",
    "intervene",
    "intervention_curve",
    "learn_graph",
    "read_bif",
    "rebuild",
    "score",
    "to_pgmpy",
    "variables_from_table",
    "write_bif",
]
